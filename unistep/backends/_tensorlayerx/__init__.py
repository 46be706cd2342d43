"""TensorLayerX's modules, on TensorFlow and on torch. Importing a file of this folder needs TensorLayerX."""
