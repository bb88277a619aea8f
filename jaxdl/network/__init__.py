"""Networks: immutable descriptions of how layers are wired, and the executor that runs them."""
