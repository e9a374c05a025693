from phoneprune_export.dimensions import ModelDimensions
from phoneprune_export.transforms.dead_units import remove_dead_units


def test_dimensions_match_the_transformers_config(checkpoint):
    expected = ModelDimensions(
        mel_bin_count=80,
        model_width=32,
        head_size=16,
        encoder_layer_count=2,
        decoder_layer_count=2,
        vocabulary_size=256 + 10 + 1501,  # text, special and timestamp tokens
        text_position_count=40,
        has_tied_embedding=True,
        unit_counts={
            "encoder.layers.0.attention": 2,
            "encoder.layers.0.feed": 48,
            "encoder.layers.1.attention": 2,
            "encoder.layers.1.feed": 48,
            "decoder.layers.0.attention": 2,
            "decoder.layers.0.cross": 2,
            "decoder.layers.0.feed": 48,
            "decoder.layers.1.attention": 2,
            "decoder.layers.1.cross": 2,
            "decoder.layers.1.feed": 48,
        },
    )
    assert checkpoint.dimensions == expected
    assert checkpoint.dimensions.blocks == list(expected.unit_counts)


def test_a_derived_checkpoint_has_its_own_dimensions(masked_checkpoint):
    assert masked_checkpoint.dimensions.self_attention_head_counts == {0: 2, 1: 2}
    dimensions = remove_dead_units(masked_checkpoint).dimensions
    assert dimensions.self_attention_head_counts == {0: 1, 1: 2}
    assert dimensions.unit_counts["encoder.layers.0.feed"] == 43
