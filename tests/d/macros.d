#!/usr/bin/env -S rdtrace -qs
/* A missing argument is 0 or "" under defaultargs, and a pragma applies to the whole script. */
BEGIN
{
	printf("%d [%s] %s %d\n", $1, $$2, strjoin("abcd", "efgh"), sizeof (string));
	exit(0);
}

#pragma D option defaultargs	/* with a comment */
#pragma D option strsize=6
