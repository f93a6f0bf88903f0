/*
 * The distribution of sizes asked of malloc, calloc and realloc.
 */
#pragma D option quiet

pid$target::malloc:entry  { @sizes["malloc (bytes)"] = quantize(arg0); }
pid$target::calloc:entry  { @sizes["calloc (bytes)"] = quantize(arg0 * arg1); }
pid$target::realloc:entry { @sizes["realloc (bytes)"] = quantize(arg1); }
