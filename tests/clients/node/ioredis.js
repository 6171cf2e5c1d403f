// ioredis on its default settings. It sends a script's body once per connection, so the EVALSHA
// inside MULTI works on a new master only if the proxy has loaded the script there.

import { Redis } from "ioredis";
import { address, complain, run } from "./report.js";

const done = "done:ioredis";
const client = new Redis(address).on("error", complain);
client.defineCommand("push", { numberOfKeys: 1, lua: "return redis.call('RPUSH', KEYS[1], ARGV[1])" });

await run(async (job) => {
  for (const [error] of await client.multi().push(done, job).llen(done).exec()) {
    if (error) throw error;
  }
});
