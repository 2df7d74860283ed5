"""What is public stays public, is documented, and imports without the extras."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest

import torchest

PUBLIC = {
    "torchest": """
        BestExporter BinaryClassHead CheckpointError CheckpointSaverListener CheckpointState
        ClusterError ClusterSpec ConfigError CoordinatorMode DNNClassifier DNNEstimator
        DNNLinearCombinedClassifier DNNLinearCombinedEstimator DNNLinearCombinedRegressor
        DNNRegressor DistributeConfig Estimator EstimatorSpec EvalSpec ExportError Exporter
        FinalExporter Head Hook InputError LatestExporter LinearClassifier LinearEstimator
        LinearRegressor LoggingTensorHook LogisticRegressionHead ModeKeys ModelFnError
        MultiClassHead MultiHead MultiLabelHead NanLossDuringTrainingError NotFoundError
        MismatchError StalledError TableFullError
        PeerLostError PoissonRegressionHead ProfilerHook RegressionHead ReplicaError Run RunConfig
        StepCounterHook StopAtStepHook TorchestError TrainSpec VocabInfo WarmStartSettings
        __version__ copy_checkpoint data distribute export feature_column get_checkpoint_state
        latest_checkpoint
        learn list_variables load_variable metrics optim stop_if_higher_hook stop_if_lower_hook
        stop_if_no_decrease_hook stop_if_no_increase_hook summary supervised train_and_evaluate
        verify compare operations rollback status undo_rollback
    """,
    "torchest.canned": """
        BinaryClassHead DNNClassifier DNNEstimator DNNLinearCombinedClassifier
        DNNLinearCombinedEstimator DNNLinearCombinedRegressor DNNRegressor Head LinearClassifier
        LinearEstimator LinearRegressor LogisticRegressionHead MultiClassHead MultiHead
        MultiLabelHead PoissonRegressionHead RegressionHead
    """,
    "torchest.checkpoint": """
        CheckpointState copy_checkpoint get_checkpoint_state latest_checkpoint list_variables
        load_variable
    """,
    "torchest.operations": """
        Comparison JobStatus Rollback RunSummary compare rollback status undo_rollback
    """,
    "torchest.cluster": "ClusterSpec",
    "torchest.data": """
        AUTOTUNE Dataset FixedLenFeature FixedLenSequenceFeature TFRecordWriter TensorSpec
        VarLenFeature parse_example parse_sequence_example parse_single_example
        parse_single_sequence_example serialize_example serialize_sequence_example
    """,
    "torchest.distribute": """
        ClusterCoordinator DistributedDataset DistributedIterator DistributionStrategy Embedding
        EmbeddingBag InputContext InputOptions InputReplicationMode InputWorkers MirroredStrategy
        DynamicEmbedding FullyShardedStrategy
        MultiWorkerMirroredStrategy OneDeviceStrategy Optional ParameterServerStrategy
        PerWorkerValues ReduceOp RemoteValue ReplicaContext Server SharedModel Strategy TensorSpec
        TowerContext Variable VariableAggregation VariableSynchronization get_cross_replica_context
        get_cross_tower_context get_distribution_strategy get_replica_context get_strategy
        get_tower_context has_distribution_strategy has_strategy variable
    """,
    "torchest.export": """
        ExportedModel build_parsing_serving_input_receiver_fn build_raw_serving_input_receiver_fn
        EntryPoint load
    """,
    "torchest.feature_column": """
        DenseFeatures FeatureColumn FeatureEncoder LinearModel Standardize bucketized_column
        categorical_column_with_dynamic_ids
        categorical_column_with_hash_bucket categorical_column_with_identity
        categorical_column_with_vocabulary_file categorical_column_with_vocabulary_list
        classifier_parse_example_spec crossed_column embedding_column indicator_column
        make_parse_example_spec numeric_column regressor_parse_example_spec shared_embeddings
        weighted_categorical_column SequenceFeatures sequence_numeric_column
        sequence_categorical_column_with_dynamic_ids
        sequence_categorical_column_with_hash_bucket
        sequence_categorical_column_with_identity
        sequence_categorical_column_with_vocabulary_file
        sequence_categorical_column_with_vocabulary_list
    """,
    "torchest.learn": """
        BaseMonitor EveryN Experiment ValidationMonitor clear_summary_writers evaluate
        get_summary_writer infer learn_runner replace_monitors_with_hooks run_feeds run_feeds_iter
        run_n train
    """,
    "torchest.learn.learn_runner": "run",
    "torchest.metrics": """
        Metric accuracy auc collect mean mean_absolute_error mean_squared_error precision recall
        root_mean_squared_error top_k_accuracy f1_score grouped_auc ndcg
    """,
    "torchest.optim": "Ftrl",
    "torchest.summary": """
        Histogram Image JsonLinesTracker LogEntry MLflowTracker TensorBoardTracker TrackedRun
        Tracker WandbTracker histogram image is_recording scalar text
    """,
}
EXTRAS = {"pyarrow", "google_crc32c", "starlette", "uvicorn", "s3fs", "zmq", "sklearn", "pandas"}
SERVING = {"grpc", "httptools", "prometheus_client", "uvloop"}


def has_docstring(value):
    if not inspect.isclass(value):
        return bool(inspect.getdoc(value))
    # A class needs its own, and not the signature that a dataclass or a named tuple is given.
    return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")


def methods(cls):
    """The public methods and properties that `cls` has from torchest, and not from torch."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        if not name.startswith("_") and owner.__module__.startswith("torchest"):
            value = getattr(cls, name)
            if inspect.isroutine(value) or isinstance(value, property):
                yield name, value


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    assert sorted(importlib.import_module(name).__all__) == sorted(PUBLIC[name].split())


def test_no_other_package_declares_public_names():
    found = [m.name for m in pkgutil.iter_modules(torchest.__path__, "torchest.")]
    modules = [importlib.import_module(name) for name in found if name != "torchest.__main__"]
    assert {module.__name__ for module in modules if hasattr(module, "__all__")} <= set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_and_methods_have_docstrings(name):
    module = importlib.import_module(name)
    values = {key: getattr(module, key) for key in module.__all__ if key != "__version__"}
    for key, value in list(values.items()):
        if inspect.isclass(value):
            values.update({f"{key}.{method}": found for method, found in methods(value)})
    assert [key for key, value in values.items() if not has_docstring(value)] == []


@pytest.mark.processes
def test_importing_loads_no_extra():
    command = [sys.executable, "-c", "import sys, torchest; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "torchest" in loaded
    assert {*loaded} & {*EXTRAS, "tensorflow", "mlflow", "wandb", *SERVING} == set()


@pytest.mark.processes
def test_a_ready_made_estimator_trains_and_resumes_without_importing_the_compiler(tmp_path):
    script = """
import sys, torch, torchest as te
rows = te.data.Dataset.from_tensor_slices(({"x": torch.ones(4)}, torch.ones(4))).batch(2)
estimator = te.LinearRegressor([te.feature_column.numeric_column("x")], sys.argv[1])
print(estimator.train(rows).train(rows).get_variable_value("global_step"), *sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert printed[0] == "4"
    assert "torch._dynamo" not in printed
