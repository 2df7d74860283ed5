"""The names that tf.estimator's canned estimators give to our models' variables."""

_EMBEDDINGS = {
    "dnn.inputs": "dnn/input_from_feature_columns/input_layer",
    "linear.dense": "linear/linear_model",
}
_DENSE = {"weight": "kernel", "bias": "bias"}
_NORMS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}


def tensorflow_names(name: str) -> list[str]:
    """The names that a `state_dict` key, or a `<layer>/<column>`, may have in TensorFlow."""
    layer, _, column = name.partition("/")
    if column and layer in _EMBEDDINGS:
        return [f"{_EMBEDDINGS[layer]}/{column}/embedding_weights"]
    match layer.split("."):
        case ["linear"]:
            return [f"linear/linear_model/{column}/weights"]
        case ["linear", "bias"]:
            return ["linear/linear_model/bias_weights"]
        case ["dnn", "logits", part]:
            return [f"dnn/logits/{_DENSE[part]}"]
        case ["dnn", "hidden", number, part]:
            return [f"dnn/hiddenlayer_{number}/{_DENSE[part]}"]
        case ["dnn", "batch_norm", number, part]:
            return [f"dnn/hiddenlayer_{number}/batchnorm_{number}/{_NORMS[part]}"]
    return []
