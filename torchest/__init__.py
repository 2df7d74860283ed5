"""TensorFlow's Estimator and tf.distribute, rebuilt on PyTorch."""
