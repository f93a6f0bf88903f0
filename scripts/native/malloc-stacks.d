/*
 * The 20 stacks that ask malloc, calloc and realloc for the most bytes.
 */
#pragma D option quiet

pid$target::malloc:entry  { @bytes[ustack(12)] = sum(arg0); }
pid$target::calloc:entry  { @bytes[ustack(12)] = sum(arg0 * arg1); }
pid$target::realloc:entry { @bytes[ustack(12)] = sum(arg1); }

END
{
    trunc(@bytes, 20);
    printa("%@d bytes from%-4k\n", @bytes);
}
