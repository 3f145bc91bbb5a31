"""Every private JAX import and every difference between JAX versions."""
