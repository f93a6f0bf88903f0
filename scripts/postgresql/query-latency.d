/*
 * The distribution of statement times, by the statement's first word.
 */
#pragma D tool postgresql/query-latency
#pragma D option quiet

self uint64_t start;
self string verb;

/*
 * query-start misses prepared statements and query-done misses failures. statement-status sees them all: it fires
 * for each message of a statement, and with NULL when the backend goes idle. A statement that is only prepared is not
 * counted, but one that fails before it can execute is.
 */
postgresql:::query-start,
postgresql:::query-execute-start,
postgresql:::transaction-abort
/self->start/
{
    self->counts = 1;
}

/* A backend that is terminated exits without going idle. */
postgresql:::statement-status,
proc:::exit
/self->counts/
{
    @latency[strjoin(self->verb, " (us)")] = quantize((timestamp - self->start) / 1000);
}

postgresql:::statement-status
/self->counts || arg0 == NULL/
{
    self->counts = 0;
    self->start = 0;
}

postgresql:::statement-status
/arg0 != NULL/
{
    self->start = self->start ? self->start : timestamp;
    /* Many frameworks put a comment first. */
    this->text = args->query;
    this->skip = index(this->text, "/*") == 0 ? index(this->text, "*/") + 2 :
        index(this->text, "--") == 0 ? index(this->text, "\n") + 1 : 0;
    this->word = strtok(substr(this->text, this->skip), " \t\r\n(;");
    self->verb = this->word == NULL ? "EMPTY" : toupper(this->word);
}
