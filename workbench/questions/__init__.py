"""One folder for each question that a user can ask. docs/architecture.md has their layout."""
