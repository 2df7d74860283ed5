"""The messages of TensorFlow Serving's gRPC API, as far as this server reads or writes them.

They are built in a pool of their own, so they cannot clash with TensorFlow's in one process. Only
the numbers and types of fields reach the wire. A field here is `number name type`, where `*` marks
a repeated one, and `{}` a map from text.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "tensorflow.serving"

_DATA_TYPES = """
    INVALID=0 FLOAT=1 DOUBLE=2 INT32=3 UINT8=4 INT16=5 INT8=6 STRING=7 COMPLEX64=8 INT64=9 BOOL=10
    BFLOAT16=14 UINT16=17 COMPLEX128=18 HALF=19 UINT32=22 UINT64=23
"""
ENUMS = {
    "DataType": {f"DT_{k}": int(v) for k, v in (own.split("=") for own in _DATA_TYPES.split())},
    "State": {"UNKNOWN": 0, "AVAILABLE": 30, "END": 50},
    "Code": {"OK": 0, "DATA_LOSS": 15},
}
MESSAGES = {
    "Int64Value": "1 value int64",
    "Any": "1 type_url string, 2 value bytes",
    "Dim": "1 size int64, 2 name string",
    "TensorShapeProto": "2 dim *Dim, 3 unknown_rank bool",
    "TensorProto": """1 dtype DataType, 2 tensor_shape TensorShapeProto, 4 tensor_content bytes,
        5 float_val *float, 6 double_val *double, 7 int_val *int32, 8 string_val *bytes,
        9 scomplex_val *float, 10 int64_val *int64, 11 bool_val *bool, 12 dcomplex_val *double,
        13 half_val *int32, 16 uint32_val *uint32, 17 uint64_val *uint64""",
    "ModelSpec": """1 name string, 2 version Int64Value, 3 signature_name string,
        4 version_label string""",
    "PredictRequest": "1 model_spec ModelSpec, 2 inputs {}TensorProto, 3 output_filter *string",
    "PredictResponse": "1 outputs {}TensorProto, 2 model_spec ModelSpec",
    "BytesList": "1 value *bytes",
    "FloatList": "1 value *float",
    "Int64List": "1 value *int64",
    "Feature": "1 bytes_list BytesList, 2 float_list FloatList, 3 int64_list Int64List",
    "Features": "1 feature {}Feature",
    "Example": "1 features Features",
    "ExampleList": "1 examples *Example",
    "ExampleListWithContext": "1 examples *Example, 2 context Example",
    "Input": "1 example_list ExampleList, 2 example_list_with_context ExampleListWithContext",
    "ClassificationRequest": "1 model_spec ModelSpec, 2 input Input",
    "Class": "1 label string, 2 score float",
    "Classifications": "1 classes *Class",
    "ClassificationResult": "1 classifications *Classifications",
    "ClassificationResponse": "1 result ClassificationResult, 2 model_spec ModelSpec",
    "RegressionRequest": "1 model_spec ModelSpec, 2 input Input",
    "Regression": "1 value float",
    "RegressionResult": "1 regressions *Regression",
    "RegressionResponse": "1 result RegressionResult, 2 model_spec ModelSpec",
    "TensorInfo": "1 name string, 2 dtype DataType, 3 tensor_shape TensorShapeProto",
    "SignatureDef": "1 inputs {}TensorInfo, 2 outputs {}TensorInfo, 3 method_name string",
    "SignatureDefMap": "1 signature_def {}SignatureDef",
    "GetModelMetadataRequest": "1 model_spec ModelSpec, 2 metadata_field *string",
    "GetModelMetadataResponse": "1 model_spec ModelSpec, 2 metadata {}Any",
    "GetModelStatusRequest": "1 model_spec ModelSpec",
    "StatusProto": "1 error_code Code, 2 error_message string",
    "ModelVersionStatus": "1 version int64, 2 state State, 3 status StatusProto",
    "GetModelStatusResponse": "1 model_version_status *ModelVersionStatus",
}


def _add_field(message: Any, number: int, name: str, kind: str) -> None:
    field = message.field.add(number=number, name=name)
    field.label = field.LABEL_REPEATED if kind[0] in "*{" else field.LABEL_OPTIONAL
    if kind.startswith("{}"):
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, 1, "key", "string")
        _add_field(entry, 2, "value", kind[2:])
        field.type, field.type_name = field.TYPE_MESSAGE, f".{PACKAGE}.{message.name}.{entry.name}"
    elif (kind := kind.lstrip("*")).islower():
        field.type = getattr(field, f"TYPE_{kind.upper()}")
    else:
        field.type = field.TYPE_ENUM if kind in ENUMS else field.TYPE_MESSAGE
        field.type_name = f".{PACKAGE}.{kind}"


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="serving", package=PACKAGE, syntax="proto3")
    for name, values in ENUMS.items():
        file.enum_type.add(name=name, value=[{"name": k, "number": v} for k, v in values.items()])
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field, kind in map(str.split, fields.split(",")):
            _add_field(message, int(number), field, kind)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(f"{PACKAGE}.{name}") for name in MESSAGES}
    return {name: message_factory.GetMessageClass(own) for name, own in found.items()}


CLASSES = _build()
