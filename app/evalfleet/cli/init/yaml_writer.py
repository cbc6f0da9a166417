"""Formats the experiment that `evalfleet init` writes as YAML, with a comment on each section."""

from collections.abc import Mapping
from typing import Any

import yaml

SCHEMA_FILE_NAME = "evalfleet.schema.json"
_SECTION_COMMENTS = {
    "name": "Names the output directory under runs/, and the total that spend caps apply to.",
    "task": "How answers are parsed and scored. A label may have wordings: `1: [spam, junk]`.",
    "datasets": "Paths are relative to this file. Without `train`, examples are other test items.",
    "prompts": "Jinja templates. Each one is scored separately, so add your own.",
    "models": "provider/name. The key is <PROVIDER>_API_KEY, in the environment or .env. Options:\n"
    "#   params: {max_tokens: MAX_TOKENS}  # includes a reasoning model's thinking tokens\n"
    "#   limits: {tpm: 1000000}",
    "shots": "Examples per prompt. Try [0, 4, 16], with `seeds: [1, 2, 3]` to resample them.",
}


class _ExperimentDumper(yaml.SafeDumper):
    """Writes multi-line strings as literal blocks, and lists in flow style."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)

    def represent_flow_list(self, values: list[Any]) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", values, flow_style=True)


_ExperimentDumper.add_representer(str, _ExperimentDumper.represent_text)
_ExperimentDumper.add_representer(list, _ExperimentDumper.represent_flow_list)


def dump_commented_yaml(sections: Mapping[str, Any], model_id: str) -> str:
    # A local model's context may be shorter than the `max_tokens` that a reasoning model needs.
    max_tokens = "256" if model_id.startswith("local/") else "4096"
    blocks = [f"# yaml-language-server: $schema={SCHEMA_FILE_NAME}\n"]
    for key, value in sections.items():
        comment = _SECTION_COMMENTS[key].replace("MAX_TOKENS", max_tokens)
        body = yaml.dump(
            {key: value}, Dumper=_ExperimentDumper, sort_keys=False, allow_unicode=True, width=100
        )
        blocks.append(f"# {comment}\n{body}")
    return "\n".join(blocks)
