"""The C export: `operations` turns traced ATen calls into `steps`, `loops` writes those, and `file` wraps them."""
