"""The names that exist only so that DI-engine's scripts run. Each is exported, lazily, from where DI-engine has it."""
