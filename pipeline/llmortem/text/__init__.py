"""Text that every stage handles alike: names, numbers in words, escaping and redaction."""
