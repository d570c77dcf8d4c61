"""DI-engine's config dialect: its keys, and its `main_config` and `create_config` files."""
