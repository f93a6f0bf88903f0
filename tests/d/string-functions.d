/* One known answer from each string subroutine. */
BEGIN
{
	path = "/usr//lib/../bin/d.sh";
	printf("%s %s %s\n", basename(path), dirname("/usr/bin/"), cleanpath(path));
	printf("%d %d %d %d\n", strlen(path), index(path, "/", 1), rindex(path, "/"), index(path, "?"));
	printf("%s %s %s\n", strchr(path, '.'), strrchr(path, '.'), strstr(path, "bin"));
	printf("%s %s %s\n", substr(path, 1, 3), substr(path, -2), strjoin(toupper("d"), tolower("TRACE")));
	printf("%s ", strtok("a,,b", ","));
	printf("%s %d\n", strtok(NULL, ","), strtok(NULL, ",") == NULL);
	printf("%s %s %d %d\n", lltostr(-42), lltostr(255, 16), strtoll("-17"), strtoll("ff", 16));
	printf("%s\n", json("{\"user\": {\"ids\": [4, 5]}}", "user.ids[1]"));
	exit(0);
}
