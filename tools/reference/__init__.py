"""The public API as the code has it, for the reference page and for the test that pins it."""
