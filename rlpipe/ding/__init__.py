"""DI-engine compatibility names. Each is exported lazily from the module where DI-engine has it."""
