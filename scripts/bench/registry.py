"""The benchmark's rows, by name and in the order in which they run."""

from . import diffusion, evaluation, fusion, grpo, indexed, layers, prefixes, reading, rows, towers

ROWS = {
    row.__name__: row
    for row in (
        rows.document,
        rows.padded,
        rows.tail,
        fusion.compiled,
        prefixes.shared,
        prefixes.questions,
        prefixes.hybrids,
        prefixes.hybrid_questions,
        indexed.indexed,
        grpo.grpo,
        rows.memory,
        layers.working,
        layers.tiled,
        rows.prediction,
        rows.scaling,
        rows.mamba,
        rows.tower,
        towers.picture,
        diffusion.wan,
        reading.video,
        rows.generation,
        rows.planning,
        prefixes.tree,
        rows.flat,
        towers.flat_found,
        reading.video_memory,
        evaluation.evaluate,
        evaluation.evaluate_memory,
    )
}
NEED_SEVERAL_RANKS = (
    "scaling",
    "mamba",
    "tower",
    "picture",
    "wan",
    "flat",
    "flat_found",
    "video_memory",
    "evaluate_memory",
)
ON_DOUBLED_RANKS = ("flat", "flat_found", "video_memory", "evaluate_memory")
