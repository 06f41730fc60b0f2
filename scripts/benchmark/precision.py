"""Final validation loss with bfloat16 and float32 matmuls. The model is small, so that several seeds are affordable."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from scripts.benchmark.commands import Toolkit, format_table
from scripts.benchmark.workspace import Workspace

SEEDS, PRECISIONS = (1, 2, 3), ("fp32", "bf16")
FLAGS = """data-bin -s de -t en --arch transformer --share-all-embeddings --encoder-layers 2 --decoder-layers 2
    --encoder-embed-dim 128 --encoder-ffn-embed-dim 512 --encoder-attention-heads 4 --decoder-attention-heads 4
    --adam-betas 0.9,0.98 --lr 0.003 --lr-scheduler inverse_sqrt --warmup-updates 300 --max-tokens 1500 --max-epoch 5
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --validate-interval 5 --no-epoch-checkpoints
    --distributed-world-size 1 --log-format json"""


def _measure_final_loss(toolkit: Toolkit, precision: str, seed: int) -> float:
    save_directory = f"precision/{precision}-{seed}"
    toolkit.run("train", f"{FLAGS} --{precision} --seed {seed} --save-dir {save_directory}", OMP_NUM_THREADS="1")
    flags = f"data-bin --path {save_directory}/checkpoint_last.pt --log-format json"
    run = toolkit.run("validate", flags, OMP_NUM_THREADS="1")
    line = next(line for _, line in run.lines if "valid_loss" in line)
    return float(json.loads(line[line.index("{") :])["valid_loss"])


def measure_losses(workspace: Workspace) -> str:
    with ThreadPoolExecutor(workspace.core_count) as pool:
        futures = {
            precision: [pool.submit(_measure_final_loss, workspace.toolkit, precision, seed) for seed in SEEDS]
            for precision in PRECISIONS
        }
    rows = []
    for precision in PRECISIONS:
        losses = [future.result() for future in futures[precision]]
        rows.append([f"`--{precision}`", *losses, f"{mean(losses):.3f}"])
    return format_table(["Validation loss, bits", *(f"Seed {seed}" for seed in SEEDS), "Mean"], rows)
