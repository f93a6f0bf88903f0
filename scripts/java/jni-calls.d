/*
 * Calls from native code into the JVM, by JNI function.
 */
#pragma D tool java/jni-calls
#pragma D option quiet

hotspot_jni:::*-entry
{
    @calls[substr(probename, 0, -strlen("-entry"))] = count();
}

END
{
    printf("%12s  %s\n", "CALLS", "FUNCTION");
    printa("%@12d  %s\n", @calls);
}
