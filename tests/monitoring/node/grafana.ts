// Grafana's published types, narrowed to the panels in use, and as they look in JSON.

import type { Dataquery as Query } from "@grafana/grafana-foundation-sdk/prometheus";
import type * as grafana from "@grafana/schema";
import type * as bargauge from "@grafana/schema/dist/esm/raw/composable/bargauge/panelcfg/x/BarGaugePanelCfg_types.gen";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as timeline from "@grafana/schema/dist/esm/raw/composable/statetimeline/panelcfg/x/StateTimelinePanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

/** JSON has strings where the types have enums. */
type Json<T> = T extends string ? `${T}` : T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;

/** Grafana fills in the options that a panel leaves out. */
type Panel<Type, Options, Custom> = Omit<grafana.Panel, "type" | "options" | "fieldConfig" | "targets"> & {
  type: Type;
  options: Partial<Options>;
  targets: Omit<Query, "_implementsDataqueryVariant">[];
  fieldConfig: Omit<grafana.FieldConfigSource, "defaults"> & {
    defaults: Omit<grafana.FieldConfig, "custom"> & { custom?: Custom };
  };
};

/** The schema leaves an annotation's query to its data source, and publishes no type for it. */
type Annotation = grafana.AnnotationQuery & { expr: string; titleFormat: string; useValueForTime: boolean };

export type Dashboard = Json<
  Omit<grafana.Dashboard, "panels" | "annotations"> & {
    annotations: { list: Annotation[] };
    panels: (
      | grafana.RowPanel
      | Panel<"bargauge", bargauge.Options, never>
      | Panel<"stat", stat.Options, never>
      | Panel<"state-timeline", timeline.Options, timeline.FieldConfig>
      | Panel<"timeseries", timeseries.Options, timeseries.FieldConfig>
    )[];
  }
>;

// The types above must be able to refuse something.
type Panels = Dashboard["panels"];
const rest = { targets: [], fieldConfig: { defaults: {}, overrides: [] } };
export const valid: Panels = [{ ...rest, type: "stat", options: { colorMode: "value" } }];
// @ts-expect-error: no such mode.
export const wrongValue: Panels = [{ ...rest, type: "stat", options: { colorMode: "colour" } }];
// @ts-expect-error: no such option.
export const wrongKey: Panels = [{ ...rest, type: "stat", options: { colourMode: "value" } }];
