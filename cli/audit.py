from typer import Exit

from . import model_options as shared
from .options import Device, Json, Open, Out
from .terminal import announce, show, show_json, stdout_reserved

_STATUS = {"clean": 0, "backdoor": 3, "inconclusive": 4}


def audit(
    weights: shared.Weights,
    data: shared.Data,
    model: shared.Model = None,
    detectors: shared.Detectors = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    size: shared.Size = None,
    crop: shared.Crop = None,
    classes: shared.Classes = None,
    layer: shared.Layer = None,
    references: shared.References = None,
    time_limit: shared.TimeLimit = None,
    seed: shared.Seed = 0,
    out: Out = None,
    device: Device = "auto",
    as_json: Json = False,
    open_page: Open = False,
) -> None:
    """Look for a backdoor in a model. Exits with 3 if there is one, and 4 if inconclusive."""
    from .. import reports, simulator
    from ..learning.files import new_folder
    from ..reports import audit_text, run_text

    folder = new_folder(out, "audit-")
    with stdout_reserved():
        result = simulator.audit(
            weights,
            data,
            architecture=model,
            detectors=detectors,
            mean=shared.numbers(mean, "--mean"),
            std=shared.numbers(std, "--std"),
            size=size,
            crop=crop,
            classes=classes,
            layer=layer,
            references=references or (),
            time_limit=time_limit,
            seed=seed,
            device=device,
        ).store(folder)
        page = reports.write(result)
    if as_json:
        show_json(result, result.folder)
    else:
        show(
            audit_text.setting(result),
            run_text.audit_table(() if result.near_chance else result.audit, result.classes),
            " ".join([audit_text.headline(result), *audit_text.findings(result)]),
        )
    announce(page, open_page=open_page)
    raise Exit(_STATUS[result.verdict])
