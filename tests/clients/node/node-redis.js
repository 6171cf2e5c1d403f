// node-redis on its default settings. Each job travels through pub/sub before it is recorded.

import { createClient } from "redis";
import { address, complain, run } from "./report.js";

const connect = () => createClient({ socket: address }).on("error", complain).connect();
const [client, subscriber] = await Promise.all([connect(), connect()]);

await subscriber.subscribe("jobs", (job) => client.rPush("done:node-redis", job).catch(complain));
await run((job) => client.publish("jobs", String(job)));
