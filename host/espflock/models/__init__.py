"""Importers, tokenizers, quantising, and the float and integer references."""
