"""Text pre- and post-processing: segmentation, placeholders, glossaries, HTML and quality checks."""
