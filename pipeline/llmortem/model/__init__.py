"""A deployment's speed and queue, fitted from the lake. Nothing else models speed."""
