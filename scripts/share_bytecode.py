"""Links into this tox environment the bytecode that the environments beside it have compiled for the same files.

uv makes hard links to one copy of a package. Python still checks the bytecode against its source's size and time.
"""

import contextlib
import os
import sys
import sysconfig
from importlib.util import source_from_cache
from pathlib import Path


def share(theirs, ours):
    for compiled in theirs.rglob(f"__pycache__/*.{sys.implementation.cache_tag}.pyc"):
        link = ours / compiled.relative_to(theirs)
        with contextlib.suppress(OSError):  # This environment lacks the source, or has the bytecode.
            if os.path.samefile(source_from_cache(compiled), source_from_cache(link)):
                link.parent.mkdir(exist_ok=True)
                os.link(compiled, link)


if __name__ == "__main__":
    prefix, packages = Path(sys.prefix), Path(sysconfig.get_path("purelib"))
    for other in prefix.parent.iterdir():
        if other != prefix:
            # An environment that is being installed can lose a folder while it is read.
            with contextlib.suppress(OSError):
                share(other / packages.relative_to(prefix), packages)
