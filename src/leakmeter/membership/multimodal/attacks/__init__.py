"""Membership inference on models of images and texts."""

from functools import partial

from leakmeter.core.attacks import Need, attack

pair_attack = partial(
    attack,
    family="multimodal",
    stage="pre-training, fine-tuning",
    cost="the shared pass",
    reads_labels=False,
)
"""Declares an attack on image-text pairs. `wants` names the optional signals that it reads."""

dual_encoder_attack = partial(
    pair_attack,
    paper="Ko et al. 2023",
    needs=[Need.EMBEDDINGS],
    assumes="an image, its text and their embeddings",
)
captioning_attack = partial(
    pair_attack,
    paper="Hu et al. 2025",
    needs=[Need.CAPTIONS],
    stage="fine-tuning",
    assumes="images, their true texts, and the model's captions of them",
    cost="shared generations",
    knowledge="black",
    whole_set=True,
)
shadow_captioning_attack = partial(
    captioning_attack,
    needs=[Need.CAPTIONS, Need.SHADOW],
    assumes="images, their true texts, the model's captions of them, and its base model",
    cost="a shadow model, and its generations too",
    passes=4,
)
CAPTION_LOG_PROBS_ASSUMPTION = "an image, its text and the model's probabilities of its tokens"
