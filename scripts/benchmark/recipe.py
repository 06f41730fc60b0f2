"""The training flags of examples/adapters/recipe.sh that do not depend on the task, the model or the batch size."""

# --update-freq is 1 and not 8, or one upstream update would take minutes on a CPU.
TRAINING_FLAGS = """--optimizer adam --adam-betas '(0.9, 0.98)' --lr 0.0005 --lr-scheduler inverse_sqrt
    --warmup-updates 4000 --warmup-init-lr 1e-07 --criterion label_smoothed_cross_entropy --label-smoothing 0.1
    --dropout 0.3 --weight-decay 0.0001 --distributed-world-size 1 --disable-validation --log-format json"""
