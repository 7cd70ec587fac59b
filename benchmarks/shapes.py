"""The parameter shapes of well-known models."""

Shapes = list[tuple[int, ...]]


def _transformer_layer(width: int, attention: Shapes) -> Shapes:
    weights = [*attention, (width, width), (4 * width, width), (width, 4 * width)]
    return [*weights, *((shape[0],) for shape in weights), *[(width,)] * 4]


def gpt2(width: int, layers: int) -> Shapes:
    return [
        (50257, width),
        (1024, width),
        *_transformer_layer(width, [(3 * width, width)]) * layers,
        (width,),
        (width,),
    ]


def bert_large() -> Shapes:
    embeddings: Shapes = [(30522, 1024), (512, 1024), (2, 1024), (1024,), (1024,)]
    return [*embeddings, *_transformer_layer(1024, [(1024, 1024)] * 3) * 24, (1024, 1024), (1024,)]


def resnet50() -> Shapes:
    convolutions: Shapes = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        convolutions.append((4 * width, channels, 1, 1))  # the stage's shortcut
        for _ in range(blocks):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [part for shape in convolutions for part in (shape, shape[:1], shape[:1])] + [(1000, 2048), (1000,)]
