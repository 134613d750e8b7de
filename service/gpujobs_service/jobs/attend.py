"""A job whose caller waits for it: the usual way, which touches no disk."""

from starlette.requests import ClientDisconnect

from gpujobs.core.errors import Cancelled
from gpujobs.core.wire.answer import Media
from gpujobs_service.http.protocol import Exchange
from gpujobs_service.http.responses import rendering_bytes
from gpujobs_service.jobs.batching import Batcher
from gpujobs_service.jobs.job import as_error
from gpujobs_service.jobs.runner import Finished, Job
from gpujobs_service.service import Service


class Attendant:
    def __init__(self, service: Service) -> None:
        self._tickets = service.tickets
        self._batcher = Batcher(service)

    async def run(self, job: Job, media: Media, exchange: Exchange) -> Finished:
        ticket = job.ticket
        self._tickets.open(ticket)
        try:
            with exchange.cancelled_by_hang_up(), ticket.cancellable():
                accepted = await job.accept()
                finished = await self._batcher.run(job, accepted, media) if job.models else None
                waited_s = ticket.budget.queued_s + ticket.budget.worked_s  # In a batch that failed.
                finished = finished or await job.run(accepted, media, waited_s)
                # A 429 has to come before anything is kept.
                if nbytes := rendering_bytes(finished.plan.output_types, media, finished.spec.encoding):
                    await job.resources.account.admit(nbytes)
            await job.conclude(finished)
            ticket.settle(None)
        except ClientDisconnect:
            ticket.settle(Cancelled("its caller hung up"))
            raise
        except Exception as exception:
            ticket.settle(error := as_error(exception))
            raise error from None
        finally:
            self._tickets.close(ticket)
        return finished
