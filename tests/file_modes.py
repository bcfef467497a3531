"""An assertion on the modes of the files that a command has written."""

import stat


def assert_private(directory):
    """Assert that `directory` is not empty, and that nothing in it has a permission for the group or others."""
    modes = {path: path.lstat().st_mode for path in directory.rglob("*") if "__pycache__" not in path.parts}
    assert modes
    exposed = {
        str(path.relative_to(directory)): stat.filemode(mode)
        for path, mode in modes.items()
        if mode & 0o077 and not stat.S_ISLNK(mode)
    }
    assert not exposed, f"These are not private: {exposed}"
