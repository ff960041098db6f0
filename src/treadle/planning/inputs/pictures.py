"""What follows from a run's pictures: whether its model needs its tower, and which settings can't be honoured."""

from dataclasses import replace

from treadle.data.corpus import Corpus
from treadle.errors import InputError
from treadle.model.loading.config import Models
from treadle.pictures.processor import PictureProcessor, require_same_processor
from treadle.recipe import Recipe


def with_pictures(models: Models, recipe: Recipe, corpus: Corpus) -> Models:
    """Return the models with their processor if the data has pictures. Raise InputError if the run can't take them."""
    trains_on_them = any(source.store.pictures for source in corpus.training_sources)
    if recipe.model.train_vision != "none" and not trains_on_them:
        raise InputError(
            f"model.train_vision is {recipe.model.train_vision}, and data.train has no pictures. Set it to none. "
            "If an adapter has trained it already, merge that with `treadle export` and train on the result."
        )
    if not corpus.pictures or not (processor := corpus.chat_format.processor):
        return models
    if recipe.ternary:
        raise InputError("The data has pictures, and a ternary model is made on text alone. Add ternary=null.")
    for path, config in models.companions.values():
        trust, tokenizer = recipe.model.trust_remote_code, corpus.chat_format.tokenizer
        theirs = PictureProcessor.find([path], config, tokenizer, recipe.data.max_pixels, trust)
        require_same_processor(processor, theirs, path)
    return replace(models, processor=processor)
