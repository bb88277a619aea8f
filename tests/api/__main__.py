"""`make api`: pins what has been added to the public API, and rewrites its reference page."""

import sys

from tests.api import pins, reference, surface

sections = surface.sections()
current = pins.lines(sections)
if pins.FILE.exists() and (problems := pins.broken(pins.read(), current)):
    sys.exit("Nothing was written, since programs may rely on these:\n" + "\n".join(problems))
pins.FILE.write_text("\n".join(current) + "\n", encoding="utf-8")
reference.FILE.write_text(reference.page(sections), encoding="utf-8")
