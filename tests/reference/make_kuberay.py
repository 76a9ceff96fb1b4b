"""Writes kuberay.yaml: what KubeRay's CRDs say of the fields that cluster/kuberay/ uses.

    python tests/reference/make_kuberay.py CLONE v1.6.0

CLONE is a clone of ray-project/kuberay. The result allows no other field, so run this again after
adding one to a manifest.
"""

import subprocess
import sys
from pathlib import Path

import yaml

HERE = Path(__file__).parent
MANIFESTS = HERE.parents[1] / "cluster/kuberay"
CRD = "ray-operator/config/crd/bases/ray.io_{}s.yaml"
CHECKS = {"type", "required", "enum", "anyOf", "pattern", "minimum", "minLength", "maxLength"}


def pruned(schema, values):
    """The part of `schema` that describes these values, as JSON Schema."""
    if "x-kubernetes-validations" in schema:
        sys.exit(f"{values} has a rule in CEL, which JSON Schema cannot state")
    kept = {key: schema[key] for key in schema.keys() & CHECKS}
    if "items" in schema:
        kept["items"] = pruned(schema["items"], [item for value in values for item in value])
    if each := schema.get("additionalProperties"):
        kept["additionalProperties"] = pruned(each, [v for map_ in values for v in map_.values()])
    if "properties" in schema:
        kept["additionalProperties"] = False
        kept["properties"] = {
            name: pruned(field, used)
            for name, field in schema["properties"].items()
            if (used := [value[name] for value in values if name in value])
        }
    return kept


def main(clone, tag):
    schemas = {}
    for path in MANIFESTS.glob("*.yaml"):
        manifest = yaml.safe_load(path.read_text())
        show = ["git", "-C", clone, "show", f"{tag}:{CRD.format(manifest['kind'].lower())}"]
        crd = yaml.load(subprocess.check_output(show), yaml.CSafeLoader)["spec"]
        [version] = [version for version in crd["versions"] if version["storage"]]
        name = f"{crd['group']}/{version['name']} {crd['names']['kind']}"
        schemas[name] = pruned(version["schema"]["openAPIV3Schema"], [manifest])
    heading = f"# Derived by make_kuberay.py from the CRDs of KubeRay {tag} (Apache-2.0).\n"
    text = yaml.safe_dump(schemas, default_flow_style=None, width=100)
    (HERE / "kuberay.yaml").write_text(heading + text)


if __name__ == "__main__":
    main(*sys.argv[1:])
