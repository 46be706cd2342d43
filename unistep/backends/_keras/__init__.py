"""What Keras 3 models need on each of TensorFlow, torch and JAX."""
