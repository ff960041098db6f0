"""Episodes that the user's own agent leads, through an OpenAI client whose requests are recorded."""

import copy
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from treadle.data.store.prompts import Prompt, Prompter
from treadle.errors import InputError, TreadleError, import_extra
from treadle.inference.episodes.endpoint import Endpoint, response
from treadle.inference.episodes.environments import checked_reward
from treadle.inference.episodes.script import Ask, Script
from treadle.inference.episodes.seats import Seat, TimeIsUpError
from treadle.inference.episodes.transcript import Transcript
from treadle.inference.serving.limits import ApiError
from treadle.inference.serving.orders import blaming, read_chat, stated_max_tokens
from treadle.inference.serving.parameters import ChatParameters, read_parameters
from treadle.recipe.episodes import EpisodeSettings
from treadle.user_calls import on_event_loop, too_slow
from treadle.user_code import UserFunction

log = logging.getLogger(__name__)

SAMPLING_PARAMETERS = {"temperature", "top_p", "top_k", "seed"}
MOST_REFUSALS = 100  # in one episode; an agent that tries again without end would hold up the run for ever
# These would change what is sampled, or ask for what the endpoint does not keep.
UNSUPPORTED = (
    "n",
    "response_format",
    "structured_outputs",
    "ignore_eos",
    "stop_token_ids",
    "logprobs",
    "top_logprobs",
    "return_token_ids",
)


class Agent:
    """The user's agent, with the endpoint that it talks to."""

    reward_name = "agent"
    needs_main_thread = False

    def __init__(self, settings: EpisodeSettings, function: Callable) -> None:
        self._settings, self._user, self._has_set_sampling = settings, UserFunction("agent", function), False
        try:
            inspect.signature(function).bind("row", "client")
            is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        except (TypeError, ValueError):
            is_async = False
        if not is_async:
            raise InputError(str(self._user.error("must be an async function that takes (row, client).")))
        openai, self._endpoint = import_extra("openai", "agent"), Endpoint()
        self._client = openai.AsyncOpenAI(
            base_url=self._endpoint.url,
            api_key="none",
            max_retries=0,  # A request that is sent again would count as another turn.
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # which keeps a proxy from taking requests
        )

    def check_template(self, prompter: Prompter, room: int) -> None:
        """Do nothing, as only the agent knows which tools it will offer."""

    def check(self, prompt: Prompt, prompter: Prompter) -> None:
        """Do nothing, as an agent may begin with any row."""

    def script(self, prompt: Prompt, transcript: Transcript) -> Script[None]:
        """Start the agent on a row, and answer its requests in turn until it returns its reward."""
        (key, inbox), seat, seconds = self._endpoint.open_inbox(), Seat(), self._settings.reward_seconds
        running = on_event_loop(self._run(copy.deepcopy(prompt.fields), self._client.with_options(api_key=key)))
        running.add_done_callback(lambda _: inbox.put(None))
        is_cut_off, refusals = False, 0  # whether the last request came after the episode's limits were reached
        try:
            while question := (yield from seat.result(inbox.get, inbox.get, seconds))():
                try:
                    question.answer.set_result((yield from self._answer(question.body, transcript)))
                    is_cut_off = False
                except ApiError as error:
                    is_cut_off, refusals = error.code == "context_length_exceeded", refusals + 1
                    if refusals == MOST_REFUSALS:
                        raise self._user.error(f"was refused {refusals} times, and must give up: {error}") from None
                    question.answer.set_exception(error)
                finally:
                    if not question.answer.done():
                        question.answer.set_exception(ApiError("The episode has ended."))
        except TimeIsUpError:
            raise too_slow(self._user, seconds) from None
        finally:
            running.cancel()
            self._endpoint.close_inbox(key)
            seat.close()
        try:
            reward = self._user.guarded(running.result())
        except TreadleError:
            if not is_cut_off:
                raise
            reward = 0.0
        transcript.episode.own_reward = checked_reward(reward, self._user)

    def release(self) -> None:
        """Do nothing, as an agent's episodes hold nothing once they have ended."""

    def close(self) -> None:
        with suppress(TimeoutError):
            on_event_loop(self._client.close()).result(1)
        self._endpoint.close()

    async def _run(self, row: dict[str, Any], client: Any) -> Any:
        return await self._user.function(row, client)

    def _answer(self, body: bytes, transcript: Transcript) -> Script[tuple[bytes, str]]:
        parameters, episode, prompt = self._checked(body), transcript.episode, None
        transcript.follow(read_chat(parameters, transcript.tokenizer))
        if episode.turns >= self._settings.max_turns:
            episode.cut_by = "max_turns"
        else:
            with blaming("messages"):
                prompt = transcript.next_prompt()
        if not prompt:
            raise ApiError(f"The episode is cut off, by {episode.cut_by}.", "messages", code="context_length_exceeded")
        reply = yield Ask(prompt, stated_max_tokens(parameters, 0) or None, tuple(parameters.stop))
        return response(parameters, transcript.add(reply), reply.ended, (len(prompt), len(reply.ids)))

    def _checked(self, body: bytes) -> ChatParameters:
        parameters = read_parameters(body, is_chat=True)
        assert isinstance(parameters, ChatParameters)
        for name in UNSUPPORTED:
            if getattr(parameters, name) != ChatParameters.model_fields[name].default:
                raise ApiError(f"{name} is not supported in an episode. Leave it out.", name)
        if (stated := parameters.model_fields_set & SAMPLING_PARAMETERS) and not self._has_set_sampling:
            self._has_set_sampling = True
            log.info("The run's own settings for sampling take the place of the agent's %s.", ", ".join(sorted(stated)))
        return parameters
