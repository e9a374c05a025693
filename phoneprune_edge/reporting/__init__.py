"""Text and HTML from typed reports."""
