"""One folder for each question that a Workbench answers. docs/contributing.md shows how to add one."""
