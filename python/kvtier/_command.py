"""Where the package keeps the kvtier command."""

from pathlib import Path

from kvtier import _core

# Beside the extension, since in a build tree this file is a link into the sources.
EXECUTABLE: Path = Path(_core.__file__).parent / "bin" / "kvtier"
