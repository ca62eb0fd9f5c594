"""Creating and checking a model directory's parity probe, with JAX as the reference."""

from pathlib import Path

from jaxnmt.engine import JaxEngine
from nmtcore.inference.probe import check_probe, create_probe, read_probe
from nmtcore.model.directory import Model, has_outdated_probe, load_model, save_model, write_probe


def save_with_probe(model: Model, directory: Path) -> None:
    save_model(model, directory, create_probe(model, JaxEngine(model.metadata.model, model.weights)))


def verify_probe(directory: Path) -> dict[str, float] | None:
    """Replay the directory's probe and return each tensor's relative error, or raise ParityError.

    If the probe is missing or outdated, write a new one and return None.
    """
    model = load_model(directory)
    probe = read_probe(directory)
    engine = JaxEngine(model.metadata.model, model.weights)
    if probe and not has_outdated_probe(directory):
        return check_probe(probe, model, engine)
    write_probe(create_probe(model, engine), directory)
    return None
