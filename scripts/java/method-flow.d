/*
 * Each call and return, indented by depth. It takes an argument as java/method-counts does.
 */
#pragma D tool java/method-flow
#pragma D option quiet
#pragma D option defaultarg=a.out

self int depth;

java:$$1*::entry
{
    printf("%8d %*s-> %s.%s\n", tid, 2 * self->depth, "", probemod, probefunc);
    self->depth++;
}

java:$$1*::return
{
    self->depth -= self->depth > 0;
    printf("%8d %*s<- %s.%s%s%s\n", tid, 2 * self->depth, "", probemod, probefunc,
        args->exception != NULL ? " threw " : "", args->exception);
}
