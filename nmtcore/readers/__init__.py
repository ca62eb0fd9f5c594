"""Readers of users' files: lines, tables, JSON Lines, TMX and IWSLT XML to sentence pairs."""
