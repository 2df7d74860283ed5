"""The arguments that several commands take."""

import click

job_file = click.argument("job_file", metavar="JOB.yaml")
overrides = click.argument("overrides", metavar="[dotted.key=value]...", nargs=-1)
checkpoint = click.option(
    "--checkpoint", metavar="PATH", help="A checkpoint's folder, or `best`.  [default: the newest]"
)
