"""What the loader of an engine with a quantised checkpoint needs in place of plain weights."""
