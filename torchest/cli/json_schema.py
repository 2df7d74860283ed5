"""`torchest schema`."""

import json
from typing import Any

import click
from pydantic.json_schema import GenerateJsonSchema

from torchest.cli.schema import JobFile

Schema = dict[str, Any]

_REFERENCE = {"type": "string", "pattern": ":|\\$\\{"}
_VARIABLE = {"type": "string", "pattern": "\\$\\{"}
_GROUPED_DIGITS = {"type": "string", "pattern": "^[0-9][0-9_]*$"}  # text, to most YAML readers
_CANNED = {
    "description": "A ready-made estimator, and its arguments.",
    "type": "object",
    "properties": {"type": {"type": "string"}},
    "required": ["type"],
}


@click.command()
def schema() -> None:
    """Print the JSON Schema of job files, with which editors complete and check keys.

    \b
    Example:
      torchest schema > job.schema.json
    Then begin the job file with:
      # yaml-language-server: $schema=job.schema.json
    """
    click.echo(json.dumps(job_schema(), indent=2))


def job_schema() -> Schema:
    """The schema of a job file as it is written: with its short forms, and with variables."""
    whole = JobFile.model_json_schema(schema_generator=_WithVariables)
    parts, sections = whole["$defs"], whole["properties"]
    type_alone = {
        name: parts[name]["properties"]["type"]
        for name in ("StrategySection", "ExporterSection", "TrackerSection")
    }
    other_forms: dict[str, list[Schema]] = {
        "Call": [_REFERENCE],
        "RunSection": [{"type": "null"}],
        "StrategySection": [type_alone["StrategySection"], {"type": "null"}],
        "ExporterSection": [type_alone["ExporterSection"], {"$ref": "#/$defs/Call"}],
        "TrackerSection": [type_alone["TrackerSection"], {"$ref": "#/$defs/Call"}],
    }
    for name, forms in other_forms.items():
        parts[name] = {"anyOf": [parts[name], *forms]}
    for name in ("TrainSection", "EvalSection"):
        parts[name]["oneOf"] = [{"required": ["input_fn"]}, {"required": ["input"]}]
    sections["estimator"] = {"anyOf": [sections["estimator"], _CANNED]}
    return {"$schema": _WithVariables.schema_dialect, **whole}


class _WithVariables(GenerateJsonSchema):
    """Lets `${NAME}` stand for any single value."""

    def int_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().int_schema(schema), _GROUPED_DIGITS, _VARIABLE]}

    def float_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().float_schema(schema), _GROUPED_DIGITS, _VARIABLE]}

    def bool_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().bool_schema(schema), _VARIABLE]}

    def literal_schema(self, schema: Any) -> Schema:
        return {"anyOf": [super().literal_schema(schema), _VARIABLE]}
