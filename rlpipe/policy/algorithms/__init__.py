"""The bundled algorithms, a file each."""
