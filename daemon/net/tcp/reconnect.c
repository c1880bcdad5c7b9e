/*
 * Replaces all of a link's streams when one fails. Each end closes its own, and then tells the other over the
 * control socket how many writes have landed. Frames take effect in order, and a write's signal at the moment
 * that it is counted, so sending the rest again loses nothing and adds nothing twice.
 *
 * If the other end has closed the link, it never answers, and the control socket says so.
 */
#include <string.h>

#include "daemon/base/thread.h"
#include "daemon/net/tcp/tcp.h"

/* A link fails after this many losses, each within a second of the last, unless a transfer gets through. */
enum { MAX_LOSSES = 32, RECENT_MS = 1000 };

/* A stripe's close may overtake the peer's last ack, so this reads once more. */
void tcp_reconnect(struct tcp_link *link)
{
    struct net_link *net = link->net;
    int64_t now = worker_now(net->comm->worker);
    if (link->ready)
        tcp_receive(link);
    streams_close(link);
    tcp_drop_responses(link);
    tcp_complete(link);
    link->recent_losses = now - link->lost_at < RECENT_MS * NS_PER_MS ? link->recent_losses + 1 : 1;
    link->lost_at = now;
    if (link->lost && link->recent_losses > MAX_LOSSES)
        tcp_fail(link, "its connections fail as soon as they are made:", strerrordesc_np(link->lost));
    link->lost = 0;
    link->resuming = true;
    link->landed_acked = link->landed;
    net->events->send(net, &(struct tcp_resume){++link->epoch, link->landed}, sizeof(struct tcp_resume));
}

const char *tcp_on_resume(struct tcp_link *link, const struct tcp_resume *resume)
{
    if (resume->epoch != (uint64_t)link->epoch + !link->resuming)
        return "a message to reconnect that is out of order";
    if (!link->resuming)
        tcp_reconnect(link);
    if (resume->landed < link->writes_landed || resume->landed > link->writes_sent)
        return "an acknowledgement for what was not sent";
    link->writes_landed = resume->landed;
    link->resuming = false;
    tcp_complete(link);
    tcp_rewind(link);
    if (link->net->comm->node < link->net->node)
        streams_dial(link);
    streams_try_start(link);
    return NULL;
}
