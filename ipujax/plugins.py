"""Import the modules in which installed packages register their own families, tasks and schedules."""

from importlib.metadata import entry_points

ENTRY_POINT_GROUP = "ipujax.plugins"


def load_plugins() -> None:
    """Import every module that is named in the group of entry points."""
    for plugin in entry_points(group=ENTRY_POINT_GROUP):
        plugin.load()
