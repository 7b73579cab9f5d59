"""Adapters for Lightning and Transformers. Import each from its own package, with its extra."""
