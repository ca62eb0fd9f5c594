"""Translation over either twin: the Engine protocol, search options, Translator and parity probe."""
