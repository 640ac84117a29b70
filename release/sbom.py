"""The CycloneDX bill of materials, from the metadata of the wheels themselves."""

import uuid
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

from cyclonedx.contrib.license.factories import LicenseFactory
from cyclonedx.model import HashAlgorithm, HashType
from cyclonedx.model.bom import Bom
from cyclonedx.model.component import Component, ComponentScope, ComponentType
from cyclonedx.output.json import JsonV1Dot6
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packageurl import PackageURL
from packaging.utils import canonicalize_name

from release import ReleaseError
from release.archives import sha256
from release.wheels import EXTRA, Wheel


def bill_of_materials(product: str, wheels: list[Wheel], epoch: int) -> str:
    """What only the server extra needs has the scope `optional`."""
    by_name = {wheel.name: wheel for wheel in wheels}
    components = {wheel.name: _component(wheel) for wheel in wheels}
    digests = " ".join(digest.content for c in components.values() for digest in c.hashes)
    bom = Bom(serial_number=uuid.uuid5(uuid.NAMESPACE_OID, f"{epoch} {digests}"))
    bom.metadata.timestamp = datetime.fromtimestamp(epoch, UTC)
    bom.metadata.component = components[product]
    bom.metadata.component.type = ComponentType.APPLICATION

    plain = _graph(by_name, product, "")
    for name, component in components.items():
        if name != product:
            component.scope = ComponentScope.REQUIRED if name in plain else ComponentScope.OPTIONAL
            bom.components.add(component)
    for name, needed in _graph(by_name, product, EXTRA).items():
        bom.register_dependency(components[name], [components[other] for other in needed])

    text = JsonV1Dot6(bom).output_as_string(indent=2) + "\n"
    if problem := JsonStrictValidator(SchemaVersion.V1_6).validate_str(text):
        raise ReleaseError(f"the SBOM is not valid CycloneDX: {problem}")
    return text


def _graph(wheels: Mapping[str, Wheel], root: str, extra: str) -> dict[str, set[str]]:
    """Each package that `root[extra]` brings in, and those that it asks for."""
    graph: dict[str, set[str]] = defaultdict(set)
    pending, seen = {(root, extra)}, set()
    while pending:
        name, asked = pending.pop()
        seen.add((name, asked))
        needed = graph[name]
        for requirement in wheels[name].requirements(asked):
            other = canonicalize_name(requirement.name)
            needed.add(other)
            pending |= {(other, each) for each in requirement.extras or {""}} - seen
    return graph


def _component(wheel: Wheel) -> Component:
    licence = _licence(wheel)
    return Component(
        name=wheel.name,
        version=wheel.version,
        bom_ref=f"{wheel.name}=={wheel.version}",
        purl=PackageURL("pypi", name=wheel.name, version=wheel.version),
        hashes=[HashType(alg=HashAlgorithm.SHA_256, content=sha256(wheel.path))],
        licenses=[LicenseFactory().make_from_string(licence)] if licence else [],
    )


def _licence(wheel: Wheel) -> str | None:
    def field(name: str) -> list[str]:
        return wheel.metadata.get_all(name) or []

    # The older License field holds a name in some wheels, and the whole text in others.
    names = [text for text in field("License") if 0 < len(text) < 80 and "\n" not in text]
    classes = [c.rpartition(" :: ")[2] for c in field("Classifier") if c.startswith("License ::")]
    return next(iter(field("License-Expression") + names + classes), None)
