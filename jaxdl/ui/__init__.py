"""The dashboard, behind the commands `jaxdl ui` and `jaxdl report`. It only reads stored runs."""
